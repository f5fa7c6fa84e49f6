"""The seam in the SDKs' HTTP clients. Nothing else in this library imports an SDK."""
