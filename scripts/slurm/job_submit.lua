-- A limit on submissions needs an accounting database. This gives the same refusal without one.
-- While the file exists, it holds the number of jobs that will still be accepted.
local ROOM = "/run/room-for-jobs"
local ESLURM_ACCOUNTING_POLICY = 2050

function slurm_job_submit(job, partitions, uid)
    local file = io.open(ROOM)
    if not file then
        return slurm.SUCCESS
    end
    local room = file:read("*n")
    file:close()
    if room == 0 then
        slurm.log_user("QOSMaxSubmitJobPerUserLimit")
        return ESLURM_ACCOUNTING_POLICY
    end
    file = io.open(ROOM, "w")
    file:write(room - 1)
    file:close()
    return slurm.SUCCESS
end

function slurm_job_modify(job, record, partitions, uid)
    return slurm.SUCCESS
end
