"""From the compiler's output to a folder that an app can use: the C API, libraries, programs and manifest."""
