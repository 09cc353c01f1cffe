"""The CUDA back end: launchers for the kernels in ``kernels_cu``."""
