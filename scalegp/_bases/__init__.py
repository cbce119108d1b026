"""Finite feature maps that approximate a kernel."""
