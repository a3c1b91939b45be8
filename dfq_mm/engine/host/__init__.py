"""One interface, ``Task``, to the models of mmsegmentation and of mmpretrain."""
