/* A stand-in for a video driver's ioctls. It knows only the kernel's own header, so a request or a
   field that Hopline lays out wrongly goes unanswered or is misread. */
#include <errno.h>
#include <linux/videodev2.h>
#include <stdio.h>
#include <string.h>

unsigned width, height, numerator, denominator, kept_width;

int answer(unsigned long request, void *argument, const char *driver, int is_free) {
    if (request == VIDIOC_QUERYCAP) {
        struct v4l2_capability *about = argument;
        memset(about, 0, sizeof *about);
        snprintf((char *)about->driver, sizeof about->driver, "%s", driver);
        snprintf((char *)about->card, sizeof about->card, "Card of %s", driver);
        about->device_caps = is_free ? V4L2_CAP_VIDEO_OUTPUT : V4L2_CAP_VIDEO_CAPTURE;
        about->capabilities = about->device_caps | V4L2_CAP_DEVICE_CAPS;
        return 0;
    }
    if (request == VIDIOC_S_FMT) {
        struct v4l2_format *format = argument;
        struct v4l2_pix_format *pix = &format->fmt.pix;
        if (format->type != V4L2_BUF_TYPE_VIDEO_OUTPUT || pix->pixelformat != V4L2_PIX_FMT_YUV420
            || pix->field != V4L2_FIELD_NONE || pix->bytesperline != pix->width
            || pix->sizeimage != pix->width * pix->height * 3 / 2
            || V4L2_MAP_YCBCR_ENC_DEFAULT(pix->colorspace) != V4L2_YCBCR_ENC_601
            || V4L2_MAP_QUANTIZATION_DEFAULT(0, pix->colorspace, V4L2_YCBCR_ENC_601)
                   != V4L2_QUANTIZATION_LIM_RANGE)
            return EINVAL;
        width = pix->width = kept_width ? kept_width : pix->width;
        height = pix->height;
        return 0;
    }
    if (request == VIDIOC_S_PARM) {
        struct v4l2_streamparm *parameters = argument;
        numerator = parameters->parm.output.timeperframe.numerator;
        denominator = parameters->parm.output.timeperframe.denominator;
        return parameters->type == V4L2_BUF_TYPE_VIDEO_OUTPUT ? 0 : EINVAL;
    }
    return ENOTTY;
}
