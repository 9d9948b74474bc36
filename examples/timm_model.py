"""A timm model with its own resizing and normalisation, on scikit-learn's two photographs.

With labelled images: advfrontier evaluate timm:resnet18.a1_in1k images/ --norm linf --out runs/resnet
"""

from PIL import Image
from sklearn.datasets import load_sample_images

import advfrontier as af

photographs = [{"image": Image.fromarray(pixels)} for pixels in load_sample_images().images]
result = af.evaluate("timm:resnet18.a1_in1k", photographs, "linf", budget=100, labels="model")
print(f"Clean predictions change at {(255 * result.distances('linf')).round(2)} / 255")
