"""What the methods share. Nothing here knows of any one method."""
