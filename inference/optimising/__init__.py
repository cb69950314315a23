"""Finding modes, and turning the highest into an estimate with its errors."""
