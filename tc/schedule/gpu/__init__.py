"""The GPU mappings for kernels that memory bounds: maps, transposes and reductions."""
