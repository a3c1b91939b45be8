"""What differs between the two hosts, mmsegmentation and mmpretrain."""
