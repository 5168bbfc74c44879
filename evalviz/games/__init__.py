"""The emulator and other Gymnasium environments, and what a network sees of them."""
