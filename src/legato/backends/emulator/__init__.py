"""The backend that runs the decode kernel in the emulator."""
