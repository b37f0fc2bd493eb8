"""Camera models, homographies, feature matching, bundle adjustment and geodesy."""
