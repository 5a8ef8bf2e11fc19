"""Native quantized tensors (quint8, qint8, qint32), and the ops of the modules that take them."""
