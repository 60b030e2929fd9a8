# Any timm model under repyolo's neck. `--weights timm/<model>` uses this, with that model and a width that suits it.
# Rows are [from, repeats, module, args, label]; see docs/models.md.
nc: 80
width_multiple: 1.75
activation: ReLU
repconv: qarepvgg
anchors:
  - [12, 16, 19, 36, 40, 28]
  - [36, 75, 76, 55, 72, 146]
  - [142, 110, 192, 243, 459, 401]

backbone:
  - [-1, 1, Timm, [resnet18]]
  - [0, 1, Select, [8], c3]
  - [0, 1, Select, [16], c4]
  - [0, 1, Select, [32]]

head:
  - [-1, 1, SPPF, [192], t5]
  - [[-1, c4], 1, UpMerge, {width: 48}]
  - [-1, 1, RepConv, [96], t4]
  - [[-1, c3], 1, UpMerge, {width: 32}]
  - [-1, 1, RepConv, [64], p3]
  - [-1, 1, RepConv, [48, 3, 2]]
  - [[-1, t4], 1, Concat, []]
  - [-1, 1, Conv, [96]]
  - [-1, 1, RepConv, [96], p4]
  - [-1, 1, RepConv, [96, 3, 2]]
  - [[-1, t5], 1, Concat, []]
  - [-1, 1, Conv, [192]]
  - [-1, 1, RepConv, [192], p5]
  - [[p3, p4, p5], 1, IDetect, [nc, anchors]]
