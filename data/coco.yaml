# COCO 2017 (cocodataset.org). Class names and their ids are read from the annotation files.
# The folder may have COCO's own layout or the one prepared for YOLOv7. It is looked for beside this file, then in the
# current folder, where `train.py --data data/coco.yaml --download` puts it (27 GB; unpacking needs about 38 GB).
path: coco

download:  # the largest first, so that the least disk is needed
  - http://images.cocodataset.org/zips/train2017.zip
  - http://images.cocodataset.org/zips/test2017.zip
  - http://images.cocodataset.org/zips/val2017.zip
  - http://images.cocodataset.org/annotations/annotations_trainval2017.zip
  - http://images.cocodataset.org/annotations/image_info_test2017.zip
