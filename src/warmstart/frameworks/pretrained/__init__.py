"""The models of transformers, diffusers and peft. Every rule about their names is asked of the library itself."""
