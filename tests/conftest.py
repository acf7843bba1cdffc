import signal

# A background job starts with Ctrl-C ignored, and the tests of it need it heard.
signal.signal(signal.SIGINT, signal.default_int_handler)
