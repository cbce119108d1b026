"""RFF, FITC, VFE and SVGP: linear regression on a finite basis."""
