"""Process groups, DTensor and FSDP."""
