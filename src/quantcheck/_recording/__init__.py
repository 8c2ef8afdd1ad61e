"""The reference's stored side of a comparison."""
