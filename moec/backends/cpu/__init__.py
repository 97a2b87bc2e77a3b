"""The TVM back end. Only a compile imports TVM: code from the cache runs without it."""
