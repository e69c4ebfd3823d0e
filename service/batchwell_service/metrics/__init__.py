"""What is measured, what follows from it, and the forms in which it is told."""
