"""What comes in and goes out together: dropped files, folders, zips and backups."""
