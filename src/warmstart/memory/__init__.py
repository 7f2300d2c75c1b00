"""Host memory at speed: staging buffers, checksums, and the only code that touches raw addresses."""
