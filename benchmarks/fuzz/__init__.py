"""Generated requests from a raw stub, wrong in their structure and hostile in their numbers."""
