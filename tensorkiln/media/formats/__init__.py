"""What a media file is, and whether it is whole: the checks that Pillow and FFmpeg leave out."""
