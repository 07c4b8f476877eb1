"""Recognises other programs' files and stores them."""
