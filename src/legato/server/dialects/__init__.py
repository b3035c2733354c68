"""The APIs that the server speaks. Each translates its requests, replies and errors, and decides nothing."""
