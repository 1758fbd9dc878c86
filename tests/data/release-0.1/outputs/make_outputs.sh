#!/bin/sh
# Writes outputs.tar.xz. Run it in this directory, with the command `emsim` of release 0.1 on the PATH.
set -e
here=$PWD
cd "$(mktemp -d)"
cp "$here/antenna.toml" .
emsim simulate antenna.toml -o out/result.h5
emsim simulate antenna.toml -o out/result.s1p
emsim simulate antenna.toml -o out/result.ts
emsim show out/result.h5 -o out/sample.png
emsim compare out/result.h5 -o out/curves.png
emsim info out/result.h5 --card out/card.html
for suffix in npz mat; do
    emsim export out/result.h5 -o out/samples.$suffix
    emsim export antenna.toml --voxel-mm 4 -o out/anatomy.$suffix
done
for suffix in vti vtk; do
    emsim export antenna.toml --voxel-mm 4 --frequency-ghz 1 -o out/anatomy.$suffix
done
emsim sar antenna.toml --frequency-ghz 1 --no-second-mesh -o out/sar.json --report out/sar.html --vtk out/sar.vtr || true
emsim reproduce tumour-maps --size tiny --workers 1 -o study
cp study/report.html study/findings.json out
emsim train lda study/tumour-maps -o model
emsim predict model study/tumour-maps -o out/predictions.npz
emsim predict model study/tumour-maps -o out/predictions.csv
tar --owner=0 --group=0 -cJf "$here/outputs.tar.xz" -C out .
