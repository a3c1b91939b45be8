"""From a trained network and a scan to masks or classes on that scan's grid."""
