"""Comparisons with RecBole and RecTools, each of which runs in a virtual environment of its own."""
