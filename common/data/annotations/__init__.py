"""What comes with the pictures: labels, captions and conditioning images."""
