"""Scans as scanners write them."""

import io

import numpy as np
import tifffile
from pydicom import Dataset, dcmwrite
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def dicom(values, kind="MONOCHROME2", **elements):
    """Signed, in 16 bits."""
    scan = Dataset()
    scan.file_meta = FileMetaDataset()
    scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    scan.SOPClassUID, scan.SOPInstanceUID = MRImageStorage, "1.2.3"
    scan.set_pixel_data(np.asarray(values, np.int16), kind, 16, generate_instance_uid=False)
    scan.update(elements)
    dcmwrite(file := io.BytesIO(), scan, enforce_file_format=True)
    return file.getvalue()
