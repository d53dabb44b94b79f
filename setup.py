from setuptools import find_packages, setup

# `kernels/` is a folder and no package: a top-level `kernels` would shadow Hugging Face's package of that name.
setup(
    packages=find_packages(include=["yolo11_fast*"]) + find_packages("kernels"),
    package_dir={"yolo11_kernels": "kernels/yolo11_kernels"},
    package_data={"": ["known.json", "tables/*.json"], "yolo11_fast": ["py.typed"], "yolo11_kernels": ["py.typed"]},
)
