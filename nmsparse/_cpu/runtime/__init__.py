"""What the CPU kernels share: compiling, vector types, threads and tiles."""
