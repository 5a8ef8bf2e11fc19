"""Checkpoints in transformers' own form: a config, and safetensors files."""
