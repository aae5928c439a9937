"""What classic YOLOv5 and ultralytics have in common. Importing it imports neither."""
