"""Search for faster variants on the GPU at hand, and keep the table small."""
