"""The tumours and lymph nodes that a scene adds to its anatomy."""
