"""What one rank holds of one bucket: its weights, its gradient and its optimizer state."""
