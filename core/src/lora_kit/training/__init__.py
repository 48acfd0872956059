"""One loop for every objective, and the folder that it keeps."""
