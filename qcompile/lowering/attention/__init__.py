"""What every back end's attention kernels share."""
