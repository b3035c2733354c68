"""The host side of the persistent decode kernel, on a GPU or in the emulator."""
