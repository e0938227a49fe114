"""Getting jobs and their data to servers and back."""
