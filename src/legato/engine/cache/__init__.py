"""What sequences keep between tokens, by kind of state, and the prefix cache."""
