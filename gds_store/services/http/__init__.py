"""HTTP servers and the Hugging Face Hub, as services."""
