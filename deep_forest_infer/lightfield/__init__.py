"""Light field rendering: synthetic aperture focal stacks on the CPU and on CUDA."""
