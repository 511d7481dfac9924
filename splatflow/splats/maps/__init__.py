"""A cloud from straight above: orthophotos and surface models."""
