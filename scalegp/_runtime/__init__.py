"""What the host provides: devices, memory, threads, files and progress bars."""
