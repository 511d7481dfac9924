"""Pictures of a cloud."""
