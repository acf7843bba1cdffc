"""Files in and out: tables, models and archives."""
