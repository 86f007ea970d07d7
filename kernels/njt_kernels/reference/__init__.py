"""The primitives in vectorised torch: their definition, and the path for any device."""
