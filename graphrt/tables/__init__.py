"""Users' files of texts, read and written a batch at a time. It knows no models."""
