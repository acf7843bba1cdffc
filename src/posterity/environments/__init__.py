"""Problems to try an agent on."""
